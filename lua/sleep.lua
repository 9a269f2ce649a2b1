-- Takes the fleet a step towards sleep. The caller repeats it until it may tell the engines:
-- when every replica has seen the gate closed and, in the mode `wait`, no request is left.
-- From then on every backend counts as asleep, whatever its engine makes of the command.
--
-- Input:  mode          'wait', 'abort' or 'keep'
--         is_first      whether this call begins the command
--         clears_cache  whether the engines will drop their prefix caches
-- Result: the gate's state; 'awake' means that a wake-up has overtaken the command
--include fence
--include backend
--include gate

local mode, is_first, clears_cache = input.mode, input.is_first, input.clears_cache

local function is_quiet(backends)
  for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
    if (tonumber(redis.call('HGET', key('seen'), id)) or 0) < meta('gate_stamp') then
      return false
    end
  end
  for _, backend in ipairs(gate_mode == 'wait' and backends or {}) do
    if backend.inflight ~= '0' then
      return false
    end
  end
  return not is_recovering()
end

if is_first and gate ~= 'asleep' then
  set_gate('falling_asleep', mode, replica)
end
local backends = all_backends()
if gate == 'falling_asleep' and is_quiet(backends) then
  set_gate('asleep', gate_mode, '')
end
for _, backend in ipairs(gate == 'asleep' and backends or {}) do
  if backend.health ~= 'unknown' and backend.state ~= 'removed' then
    backend.asleep, backend.stamp = '1', tostring(next_version())
    if clears_cache then
      forget_cache(backend)
    end
    save_backend(backend)
  end
end
return gate or 'awake'
