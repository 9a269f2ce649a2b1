-- Backend records. All fields are strings. save_backend alone derives a state from the facts,
-- and keeps the sorted sets and the subscribers in step with it.
--include lib/clock
--include lib/fleet/state
--include lib/fleet/stats

local function with_defaults(backend)
  local defaults = {
    models = '[]', group = '', weight = '1', stamp = '0',
    by_flags = '0', by_api = '0', wait_until = '0',
    by_kubernetes = '0', pod = '', pod_uid = '', pod_problem = '', pod_selection = '', pod_seen = '',
    intent = 'serve', reason = '', deadline = '0', overdue = '0',
    health = 'unknown', failing = '{}',
    asleep = '0',
    inflight = '0', holding = '0', peak = '0',
    reading = '{}', excess = '0', usual_load = '0',
    cache = backend.incarnation, written = '0', capacity = '0',
  }
  for field, value in pairs(defaults) do
    backend[field] = backend[field] or value
  end
  return backend
end

local function read_backend(address)
  local backend = read_hash(key('backend', address))
  return backend.address and with_defaults(backend) or nil
end

-- Only these fields of a record, for whoever goes through a whole fleet to change a few.
local function glance_at(address, fields)
  local found = {}
  for i, value in ipairs(redis.call('HMGET', key('backend', address), unpack(fields))) do
    found[fields[i]] = value or nil
  end
  return found
end

local function new_backend(address, url, role)
  local incarnation = tostring(next_version())
  return with_defaults({ address = address, url = url, role = role, incarnation = incarnation })
end

-- Whether the record stands for one pod, and `uid` for another that got the same address.
local function is_another_pod(backend, uid)
  local own = backend.pod_uid
  return own ~= '' and (uid or '') ~= '' and own ~= uid and not is_declared_by_hand(backend)
end

-- No drain or removal completes in a recovery window, but a drain that has completed stays so.
local function state_now(backend)
  local stays_drained = backend.state == 'drained' and backend.intent == 'drain' and is_declared(backend)
  return state_of(backend, backend.inflight == '0' and (stays_drained or not is_recovering()))
end

local function load_of(backend)
  return tonumber(redis.call('ZSCORE', key('load', backend.role), backend.address)) or 0
end

-- The prefix index names a backend together with its `cache`, so a new one drops all its entries.
local function forget_cache(backend)
  backend.cache = tostring(next_version())
end

-- Takes a backend out of every sorted set, and returns the load that it had.
local function unlist(address)
  local stored = stats_of(address)
  forget_stats(address)
  if stored.role then
    leave_pools(stored)
    redis.call('ZREM', key('load', stored.role), address)
  end
  return stored.load
end

-- Why an event happened, for people. Nil if its name says it all.
local function cause_of(backend, event)
  local cause = ''
  if event == 'health' or event == 'drop' then
    cause = select(2, next(cjson.decode(backend.failing)))
  elseif event == 'eject' then
    cause = select(2, next(cjson.decode(backend.ejected)))
  elseif event == 'pod' then
    cause = backend.pod_problem
  elseif backend.intent == 'drain' then
    cause = backend.reason
  end
  return cause ~= '' and cause or nil
end

-- The saves that one script has time for. Each of a backend's models adds a pool to keep in step.
-- Every save counts, but only a loop that asks stops. proxy/store/joining.py has the same figures.
local saves_left, SAVES_A_MODEL = 60, 0.03

local function may_save()
  return saves_left > 0
end

-- Changes the first items, and returns how many. The caller comes back with the others.
local function change_some(items, change)
  local count = 0
  while count < #items and may_save() do
    count = count + 1
    change(items[count])
  end
  return count
end

local function save_backend(backend, event)
  saves_left = saves_left - 1 - SAVES_A_MODEL * select(2, string.gsub(backend.models, ',', ','))
  local address, was_removed = backend.address, backend.state == 'removed'
  local load, version = unlist(address), next_version()
  backend.state = state_now(backend)

  if backend.state == 'removed' and not is_declared(backend) then
    -- No tombstone is needed: this one time marks every older record that is missing as removed.
    redis.call('DEL', key('backend', address))
    redis.call('ZREM', key('backends'), address)
    redis.call('HSET', key('meta'), 'forgotten_at', version)
  else
    local flat = {}
    for field, value in pairs(backend) do
      local count = #flat
      flat[count + 1], flat[count + 2] = field, value
    end
    redis.call('HSET', key('backend', address), unpack(flat))
    redis.call('ZADD', key('backends'), version, address)
  end
  if backend.state ~= 'removed' then
    redis.call('ZADD', key('load', backend.role), load, address)
    score_in_pools(stats_of(address), true)
    unsettle()
  end

  local news = { backend = address, role = backend.role, state = backend.state, version = version }
  if event then
    news.event, news.cause = event, cause_of(backend, event)
    publish(news)
  end
  if backend.state == 'removed' and not was_removed then
    news.event = 'remove'
    publish(news)
  end
end

-- Ends a drain or a removal that has nothing left to wait for, or reopens a drain.
local function settle(backend)
  local state = state_now(backend)
  if state ~= backend.state then
    save_backend(backend, state ~= 'removed' and state or nil)
  end
end
