-- Backend records. All fields are strings. `save` alone derives a state from the facts, and keeps
-- the sorted sets and the subscribers in step with it.
local pools, recovery, stats = require('fleet/pools'), require('fleet/recovery'), require('fleet/stats')
local budget, util = require('budget'), require('util')

local DEFAULTS = {
  models = '[]', group = '', weight = '1', stamp = '0',
  by_flags = '0', by_api = '0', wait_until = '0',
  by_kubernetes = '0', pod = '', pod_uid = '', pod_problem = '', pod_selection = '', pod_seen = '',
  intent = 'serve', reason = '', deadline = '0', overdue = '0',
  health = 'unknown', failing = '{}', asleep = '0',
  inflight = '0', holding = '0', peak = '0',
  reading = '{}', excess = '0', usual_load = '0', written = '0', capacity = '0',
}

local backends = {}

function backends.with_defaults(backend)
  for field, value in pairs(DEFAULTS) do
    backend[field] = backend[field] or value
  end
  backend.cache = backend.cache or backend.incarnation
  return backend
end

function backends.new(tx, address, url, role)
  return backends.with_defaults({ address = address, url = url, role = role, incarnation = tostring(tx:next_version()) })
end

function backends.addresses(tx)
  return redis.call('ZRANGE', tx:key('backends'), 0, -1)
end

function backends.read(tx, address)
  stats.write(tx, address)
  local backend = util.read_hash(tx:key('backend', address))
  return backend.address and backends.with_defaults(backend) or nil
end

-- Nil also for a tombstone.
function backends.read_member(tx, address)
  local backend = backends.read(tx, address)
  return backend and backend.state ~= 'removed' and backend or nil
end

-- Only these fields of a record, for whoever goes through a whole fleet to change a few.
function backends.glance(tx, address, fields)
  stats.write(tx, address)
  local found = {}
  for i, value in ipairs(redis.call('HMGET', tx:key('backend', address), unpack(fields))) do
    found[fields[i]] = value or nil
  end
  return found
end

function backends.is_declared_by_hand(backend)
  return backend.by_flags == '1' or backend.by_api == '1'
end

function backends.is_declared(backend)
  return backends.is_declared_by_hand(backend) or backend.by_kubernetes == '1'
end

-- Whether the record stands for one pod, and `uid` for another that got the same address.
function backends.is_another_pod(backend, uid)
  local own = backend.pod_uid
  return own ~= '' and (uid or '') ~= '' and own ~= uid and not backends.is_declared_by_hand(backend)
end

-- No drain or removal completes in a recovery window, but a drain that has completed stays so.
local function state_of(tx, backend)
  local is_idle = backend.inflight == '0' and not recovery.is_under_way(tx)
  if backend.intent == 'remove' or not backends.is_declared(backend) then
    return (backend.state == 'removed' or is_idle) and 'removed' or 'tainted'
  elseif backend.intent == 'drain' then
    return (is_idle or (backend.state == 'drained' and backend.inflight == '0')) and 'drained' or 'draining'
  elseif backend.pod_problem ~= '' then
    return 'unready'
  elseif backend.health ~= 'up' then
    return backend.health == 'down' and 'down' or 'waiting'
  end
  return backend.asleep == '1' and 'asleep' or 'serving'
end

-- The prefix index names a backend together with its `cache`, so a new one drops all its entries.
function backends.forget_cache(tx, backend)
  backend.cache = tostring(tx:next_version())
end

-- Takes a backend out of every sorted set, and returns the load that it had.
function backends.unlist(tx, address)
  local stored = stats.of(tx, address)
  tx.stats[address] = nil
  if stored.role then
    pools.leave(tx, stored)
    redis.call('ZREM', tx:key('load', stored.role), address)
  end
  return stored.load
end

-- Why an event happened, for people. Nil if its name says it all.
local function cause_of(backend, event)
  local cause = backend.intent == 'drain' and backend.reason
  if event == 'health' or event == 'drop' or event == 'eject' then
    cause = select(2, next(cjson.decode(event == 'eject' and backend.ejected or backend.failing)))
  elseif event == 'pod' then
    cause = backend.pod_problem
  end
  return cause ~= '' and cause or nil
end

function backends.save(tx, backend, event)
  tx:spend(budget.SAVE + budget.MODEL * select(2, string.gsub(backend.models, ',', ',')))
  local address, was_removed = backend.address, backend.state == 'removed'
  local load, version = backends.unlist(tx, address), tx:next_version()
  backend.state = state_of(tx, backend)

  if backend.state == 'removed' and not backends.is_declared(backend) then
    -- No tombstone is needed: this one time marks every older record that is missing as removed.
    redis.call('DEL', tx:key('backend', address))
    redis.call('ZREM', tx:key('backends'), address)
    tx:set('forgotten_at', version)
  else
    local flat = {}
    for field, value in pairs(backend) do
      flat[#flat + 1], flat[#flat + 2] = field, value
    end
    redis.call('HSET', tx:key('backend', address), unpack(flat))
    redis.call('ZADD', tx:key('backends'), version, address)
  end
  if backend.state ~= 'removed' then
    redis.call('ZADD', tx:key('load', backend.role), load, address)
    pools.enter(tx, stats.of(tx, address))
    tx:set('admission_due', 1)
  end

  local news = { backend = address, role = backend.role, state = backend.state, version = version }
  if event then
    news.event, news.cause = event, cause_of(backend, event)
    tx:publish(news)
  end
  if backend.state == 'removed' and not was_removed then
    news.event = 'remove'
    tx:publish(news)
  end
end

-- Ends a drain or a removal that has nothing left to wait for, or reopens a drain.
function backends.update_state(tx, address)
  local backend = backends.read(tx, address)
  local state = backend and state_of(tx, backend)
  if backend and state ~= backend.state then
    backends.save(tx, backend, state ~= 'removed' and state or nil)
  end
end

return backends
