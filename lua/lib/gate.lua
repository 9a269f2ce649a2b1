-- The sleep gate. While it is not `awake`, new requests wait in the queue.
--include clock
--include rules

local function set_gate(state, mode, owner, stamp)
  gate, gate_mode = state, mode
  local version = next_version()
  redis.call('HSET', key('meta'),
    'gate', state, 'gate_mode', mode, 'gate_owner', owner, 'gate_stamp', stamp or version)
  publish({ event = 'gate', state = state, version = version })
end

-- Nobody else would finish a sleep whose replica is gone, and no engine has heard of it yet.
local function reopen_orphaned_gate()
  local owner = gate == 'falling_asleep' and redis.call('HGET', key('meta'), 'gate_owner')
  if owner and redis.call('SISMEMBER', key('replicas'), owner) == 0 then
    set_gate('awake', 'wait', '')
  end
end
