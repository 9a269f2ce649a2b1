-- The tenants' usage. `usage` lists them by when each was first counted, `usage-changes` by their
-- latest change, and `usage-reports` has each replica's last report as 'number time'.
--include lib/clock
--export list_tenant, note_change, latest_change, usage_of, read_reports, write_report

local MAX_TENANTS = 4000 -- twice what a config may have, for those that have been removed
local REPORT_MS = 24 * 3600 * 1000 -- for so long, a replica that was cut off may repeat its last

local function make_room()
  local tenants = cjson.decode(redis.call('HGET', key('config'), 'config') or '{}').tenants or {}
  for _, name in ipairs(redis.call('ZRANGE', key('usage'), 0, -1)) do
    if not tenants[name] and name ~= 'default' and redis.call('ZCARD', key('usage')) > MAX_TENANTS * 0.9 then
      redis.call('ZREM', key('usage'), name)
      redis.call('ZREM', key('usage-changes'), name)
      redis.call('DEL', key('usage', name))
    end
  end
end

local function list_tenant(name, since)
  local known = tonumber(redis.call('ZSCORE', key('usage'), name))
  if not known and redis.call('ZCARD', key('usage')) >= MAX_TENANTS then
    make_room()
  end
  if not known or since < known then
    redis.call('ZADD', key('usage'), whole(since), name)
  end
end

local function latest_change()
  return tonumber(redis.call('ZREVRANGE', key('usage-changes'), 0, 0, 'WITHSCORES')[2]) or 0
end

local function note_change(name)
  redis.call('ZADD', key('usage-changes'), whole(math.max(microseconds(), latest_change() + 1)), name)
end

-- {tenant, the Unix time since which it is counted, its hash}
local function usage_of(name)
  return { name, tonumber(redis.call('ZSCORE', key('usage'), name)) or 0, redis.call('HGETALL', key('usage', name)) }
end

-- Replica -> {number, time}.
local function read_reports()
  local reports, oldest = {}, now() - REPORT_MS
  for id, text in pairs(read_hash(key('usage-reports'))) do
    local number, time = string.match(text, '(%d+) (%d+)')
    if tonumber(time) < oldest then
      redis.call('HDEL', key('usage-reports'), id)
    else
      reports[id] = { tonumber(number), tonumber(time) }
    end
  end
  return reports
end

-- Neither of the two ever falls.
local function write_report(reports, id, number, time)
  local before = reports[id] or { 0, 0 }
  reports[id] = { math.max(before[1], number), math.max(before[2], time) }
  redis.call('HSET', key('usage-reports'), id, whole(reports[id][1]) .. ' ' .. whole(reports[id][2]))
end
