-- Adds to the tenants' usage. `usage` lists them by when each was first counted.
--
-- Input:  rows  [tenant, model, counter -> number]
-- Result: nil
--include lib/clock

local MAX_TENANTS = 4000 -- twice what a config may have, for those that have been removed
local MAX_FIELDS = 500 -- of a tenant: five counters for a hundred models

local function make_room()
  local tenants = cjson.decode(redis.call('HGET', key('config'), 'config') or '{}').tenants or {}
  for _, name in ipairs(redis.call('ZRANGE', key('usage'), 0, -1)) do
    if not tenants[name] and name ~= 'default' and redis.call('ZCARD', key('usage')) > MAX_TENANTS * 0.9 then
      redis.call('ZREM', key('usage'), name)
      redis.call('DEL', key('usage', name))
    end
  end
end

local time = math.floor(now() / 1000)
for _, row in ipairs(input.rows) do
  local name, model, counts = key('usage', row[1]), row[2], row[3]
  local fields = redis.call('HLEN', name)
  if fields == 0 then
    if redis.call('ZCARD', key('usage')) >= MAX_TENANTS then
      make_room()
    end
    redis.call('ZADD', key('usage'), 'NX', time, row[1])
  elseif fields >= MAX_FIELDS and redis.call('HEXISTS', name, 'requests ' .. model) == 0 then
    model = '(other)'
  end
  for counter, count in pairs(counts) do
    redis.call('HINCRBY', name, counter .. ' ' .. model, whole(count))
  end
end
