-- Takes, keeps or ends a command's turn to work the sleep gate, so that no two commands tell the
-- engines at once.
--
-- Input:  token  an `urgent` one takes the turn from a `patient` sleep that still waits for requests
--         ttl    milliseconds for which the turn is kept; absent to end it
-- Result: 1 if the turn is the token's
--include lib/fence
--include lib/config

local token, ttl = input.token, input.ttl

local holder = redis.call('GET', key('sleeper'))
local overtakes = ttl and gate == 'falling_asleep'
  and string.find(token, '^urgent') and string.find(holder or '', '^patient')
if holder and holder ~= token and not overtakes then
  return 0
elseif ttl then
  redis.call('SET', key('sleeper'), token, 'PX', ttl)
else
  redis.call('DEL', key('sleeper'))
end
return 1
