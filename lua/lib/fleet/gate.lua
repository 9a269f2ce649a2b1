-- The sleep gate. While it is not `awake`, new requests wait in the queue.
-- One command at a time works it: the one whose token is in the lock `sleeper`, a key with a TTL.
local gate = {}

function gate.state(tx)
  return tx.meta.gate or 'awake'
end

function gate.set(tx, state, mode, stamp)
  local version = tx:next_version()
  tx:set('gate', state)
  tx:set('gate_mode', mode)
  tx:set('gate_stamp', stamp or version)
  tx:publish({ event = 'gate', state = state, version = version })
end

function gate.lock_owner(tx)
  return redis.call('GET', tx:key('sleeper'))
end

-- While the fleet falls asleep in the mode `wait`, requests that have begun may finish.
function gate.lets_in(tx, is_resumed)
  return gate.state(tx) == 'awake' or (is_resumed and gate.state(tx) == 'falling_asleep' and tx.meta.gate_mode == 'wait')
end

return gate
