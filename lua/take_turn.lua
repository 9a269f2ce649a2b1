-- Takes, keeps or ends a command's turn to work the sleep gate, so that no two commands tell the
-- engines at once.
--
-- Input:  token
--         ttl         milliseconds for which the turn is kept; absent to end it
--         is_urgent   whether it may take the turn from a sleep that still waits for requests
-- Result: 1 if the turn is the token's
--include fence
--include rules

local token, ttl, is_urgent = input.token, input.ttl, input.is_urgent

local holder = redis.call('GET', key('sleeper'))
local overtakes = is_urgent and gate == 'falling_asleep' and gate_mode == 'wait'
if holder and holder ~= token and not overtakes then
  return 0
elseif ttl then
  redis.call('SET', key('sleeper'), token, 'PX', ttl)
else
  redis.call('DEL', key('sleeper'))
end
return 1
