-- Takes the fleet a step towards sleep. The caller repeats it until it may tell the engines:
-- when every replica has seen the gate closed and, in the mode `wait`, no request is left.
-- Before it does, it calls report_asleep.lua.
--
-- Input:  token     of the caller's lock; see lock_gate.lua
--         mode      'wait', 'abort' or 'keep'
--         is_first  whether this call begins the command
-- Result: 'waiting', 'asleep', or 'overtaken' by another command
local backends, gate, RESUMED = require('fleet/backends'), require('fleet/gate'), require('queue/waiters').RESUMED

-- A request between two attempts holds no lease. It has left an admission due, or is queued.
local function is_busy(tx)
  for _, address in ipairs(backends.addresses(tx)) do
    if backends.glance(tx, address, { 'inflight' }).inflight ~= '0' then
      return true
    end
  end
  return tx.meta.admission_due or redis.call('ZCOUNT', tx:key('queue'), RESUMED, RESUMED) > 0
end

local function is_quiet(tx, mode)
  for _, id in ipairs(redis.call('SMEMBERS', tx:key('replicas'))) do
    if (tonumber(redis.call('HGET', tx:key('seen'), id)) or 0) < tx:number('gate_stamp') then
      return false
    end
  end
  local waits_for_requests = gate.state(tx) == 'falling_asleep' and mode == 'wait'
  return not (require('fleet/recovery').is_under_way(tx) or (waits_for_requests and is_busy(tx)))
end

return require('transaction').run(function(tx, input)
  if gate.lock_owner(tx) ~= input.token then
    return 'overtaken'
  elseif input.is_first then
    gate.set(tx, gate.state(tx) == 'asleep' and 'asleep' or 'falling_asleep', input.mode)
  end
  if not is_quiet(tx, input.mode) then
    return 'waiting'
  elseif gate.state(tx) ~= 'asleep' then
    gate.set(tx, 'asleep', input.mode)
  end
  return 'asleep'
end)
