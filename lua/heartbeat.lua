-- Keeps the caller alive and checks its leases. Outside a recovery window it also returns the
-- load of dead replicas, drains the backends that no live replica declares any more, and marks
-- the drains whose timeout has passed. Room that any change has made goes to the queue.
--
-- Input:  ttl, description  as for join
--         config            the FleetConfig of the caller's flags, as JSON text
--         version, applied_version  of the caller's view
--         held              the ids of the caller's leases
--         pending           ids whose reservation the caller has yet to hear of
-- Result: {1 if the leases match, replicas reclaimed, 1 if the caller is to come back,
--          the view's changes (see lib/fleet/view.lua)}
local backends, gate, pods = require('fleet/backends'), require('fleet/gate'), require('fleet/pods')
local recovery, replicas, util = require('fleet/recovery'), require('fleet/replicas'), require('util')

local SWEEPS_PER_TTL = 12
local REVIEWED = { 'by_flags', 'state', 'inflight', 'deadline', 'overdue' }
local IS_LEAVING = { draining = true, drained = true, tainted = true }

local function has_same_leases(tx, held, pending)
  local matches = 0
  for _, id in ipairs(redis.call('HKEYS', tx:key('leases', tx.replica))) do
    if not (held[id] or pending[id]) then
      return false
    end
    matches = matches + (held[id] and 1 or 0)
  end
  return matches == #held
end

local function review(tx, address, is_declared_by_flags)
  local seen = backends.glance(tx, address, REVIEWED)
  if seen.by_flags == '1' and not is_declared_by_flags then
    local backend = backends.read(tx, address)
    backend.by_flags = '0'
    backends.save(tx, backend, backends.is_declared(backend) and 'update' or 'taint')
  elseif IS_LEAVING[seen.state] and (seen.state == 'drained') ~= (seen.inflight == '0') then
    backends.update_state(tx, address)
  end
  if (seen.deadline or '0') ~= '0' and seen.overdue == '0' and seen.state ~= 'removed' then
    local backend = tx:now_ms() >= tonumber(seen.deadline) and backends.read_member(tx, address)
    if backend then
      backend.overdue = '1'
      backends.save(tx, backend, 'overdue')
    else
      tx:set('review', 1)
    end
  end
end

local function review_backends(tx)
  local declared = {}
  for _, id in ipairs(redis.call('SMEMBERS', tx:key('replicas'))) do
    for _, name in ipairs(redis.call('SMEMBERS', tx:key('declared', id))) do
      declared[name] = true
    end
  end
  tx:set('review', nil)
  tx:change_some(backends.addresses(tx), function(address) review(tx, address, declared[address]) end)
  if tx:has_time() then
    pods.follow(tx, declared)
  end
  tx:set('review', not tx:has_time() and 1 or tx.meta.review)
end

-- One sweep serves all replicas, so their number does not multiply its cost. Returns those that it has reclaimed.
local function sweep(tx, input)
  local reclaimed = {}
  tx:set('uncertain', nil)
  for _, id in ipairs(redis.call('SMEMBERS', tx:key('replicas'))) do
    if tx:has_time() and redis.call('EXISTS', tx:key('replica', id)) == 0 and replicas.deregister(tx, id) then
      tx:publish({ event = 'reclaim', replica = id })
      reclaimed[#reclaimed + 1] = id
    end
  end
  require('fleet/config').adopt_flags(tx, input.config, false)
  -- Nobody would finish a sleep whose command has ended, and no engine has heard of it yet.
  if gate.state(tx) == 'falling_asleep' and not gate.lock_owner(tx) then
    gate.set(tx, 'awake', 'wait')
  end
  if tx.meta.review then
    review_backends(tx)
  end
  tx:set('sweep_after', tx:has_time() and tx:now_ms() + math.floor(input.ttl / SWEEPS_PER_TTL) or 0)
  tx:set('admission_due', 1) -- what a request is willing to wait for changes with time
  return reclaimed
end

return require('transaction').run(function(tx, input)
  recovery.note_heartbeat(tx, input.ttl, input.description)
  redis.call('HSET', tx:key('seen'), tx.replica, input.version)
  local is_sweep_due = not recovery.is_under_way(tx) and tx:now_ms() >= tx:number('sweep_after')
  local reclaimed = is_sweep_due and sweep(tx, input) or {}
  if tx:has_time() and tx:number('pods_lag') == 1 then
    pods.follow(tx)
  end
  local has_more = not tx:has_time()
  if not has_more then -- or room would go to a dead replica's waiters
    require('queue/admission').resume(tx)
  end
  local do_leases_match = has_same_leases(tx, util.set_of(input.held), util.set_of(input.pending))
  local changes = require('fleet/view').since(tx, input.version, input.applied_version)
  return { do_leases_match and 1 or 0, reclaimed, has_more and 1 or 0, changes }
end)
