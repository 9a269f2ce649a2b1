-- Takes the fleet a step towards sleep. The caller repeats it until it may tell the engines:
-- when every replica has seen the gate closed and, in the mode `wait`, no request is left.
-- Before it does, it calls report_asleep.lua.
--
-- Input:  token     of the caller's turn; see take_turn.lua
--         mode      'wait', 'abort' or 'keep'
--         is_first  whether this call begins the command
-- Result: 'waiting', 'asleep', or 'overtaken' by another command
--include lib/fence
--include lib/fleet/gate
--include lib/queue/waiter

local token, mode, is_first = input.token, input.mode, input.is_first

-- A request between two attempts holds no lease. It has left the fleet unsettled, or is queued.
local function is_busy()
  for _, address in ipairs(redis.call('ZRANGE', key('backends'), 0, -1)) do
    if (redis.call('HGET', key('backend', address), 'inflight') or '0') ~= '0' then
      return true
    end
  end
  return is_unsettled or redis.call('ZCOUNT', key('queue'), whole(RESUMED), whole(RESUMED)) > 0
end

local function is_quiet()
  for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
    if (tonumber(redis.call('HGET', key('seen'), id)) or 0) < meta('gate_stamp') then
      return false
    end
  end
  return not (is_recovering() or (gate == 'falling_asleep' and mode == 'wait' and is_busy()))
end

if redis.call('GET', key('sleeper')) ~= token then
  return 'overtaken'
elseif is_first then
  set_gate(gate == 'asleep' and gate or 'falling_asleep', mode)
end
if not is_quiet() then
  return 'waiting'
elseif gate ~= 'asleep' then
  set_gate('asleep', mode)
end
return 'asleep'
