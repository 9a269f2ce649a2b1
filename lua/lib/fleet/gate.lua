-- The sleep gate. While it is not `awake`, new requests wait in the queue.
-- One command at a time works it: the one whose token is in `pd:sleeper`, a key with a TTL.
--include lib/clock
--include lib/config

local function set_gate(state, mode, stamp)
  gate, gate_mode = state, mode
  local version = next_version()
  redis.call('HSET', key('meta'), 'gate', state, 'gate_mode', mode, 'gate_stamp', stamp or version)
  publish({ event = 'gate', state = state, version = version })
end

-- Nobody would finish a sleep whose command has ended, and no engine has heard of it yet.
local function reopen_orphaned_gate()
  if gate == 'falling_asleep' and redis.call('EXISTS', key('sleeper')) == 0 then
    set_gate('awake', 'wait')
  end
end
