-- Takes, keeps or ends the lock on the sleep gate, so that no two commands tell the engines at once.
--
-- Input:  token  an `urgent` one takes the lock from a `patient` sleep that still waits for requests
--         ttl    milliseconds for which the lock is kept; absent to end it
-- Result: 1 if the lock is the token's
local gate = require('fleet/gate')

return require('transaction').run(function(tx, input)
  local token, ttl, owner = input.token, input.ttl, gate.lock_owner(tx)
  local overtakes = ttl and gate.state(tx) == 'falling_asleep'
    and string.find(token, '^urgent') and string.find(owner or '', '^patient')
  if owner and owner ~= token and not overtakes then
    return 0
  elseif ttl then
    redis.call('SET', tx:key('sleeper'), token, 'PX', ttl)
  else
    redis.call('DEL', tx:key('sleeper'))
  end
  return 1
end)
