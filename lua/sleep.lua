-- Takes the fleet a step towards sleep. The caller repeats it until it may tell the engines:
-- when every replica has seen the gate closed and, in the mode `wait`, no request is left.
-- From then on every backend counts as asleep, whatever its engine makes of the command.
--
-- Input:  token         of the caller's turn; see take_turn.lua
--         mode          'wait', 'abort' or 'keep'
--         is_first      whether this call begins the command
--         clears_cache  whether the engines will drop their prefix caches
-- Result: 'waiting', 'asleep', or 'overtaken' by another command
--include lib/fence
--include lib/fleet/backend
--include lib/fleet/gate
--include lib/queue/waiter

local token, mode = input.token, input.mode
local is_first, clears_cache = input.is_first, input.clears_cache

-- A request between two attempts holds no lease. It has left the fleet unsettled, or is queued.
local function is_busy(backends)
  for _, backend in ipairs(backends) do
    if backend.inflight ~= '0' then
      return true
    end
  end
  return is_unsettled or redis.call('ZCOUNT', key('queue'), whole(RESUMED), whole(RESUMED)) > 0
end

local function is_quiet(backends)
  for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
    if (tonumber(redis.call('HGET', key('seen'), id)) or 0) < meta('gate_stamp') then
      return false
    end
  end
  return not (is_recovering() or (gate == 'falling_asleep' and mode == 'wait' and is_busy(backends)))
end

if redis.call('GET', key('sleeper')) ~= token then
  return 'overtaken'
elseif is_first then
  set_gate(gate == 'asleep' and gate or 'falling_asleep', mode)
end
local backends = all_backends()
if not is_quiet(backends) then
  return 'waiting'
elseif gate ~= 'asleep' then
  set_gate('asleep', mode)
end
for _, backend in ipairs(backends) do
  if backend.health ~= 'unknown' and backend.state ~= 'removed' then
    backend.asleep, backend.stamp = '1', tostring(next_version())
    if clears_cache then
      forget_cache(backend)
    end
    save_backend(backend)
  end
end
return 'asleep'
