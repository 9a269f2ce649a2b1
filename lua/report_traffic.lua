-- Adds a replica's last second to the fleet's traffic, and its notable requests to their list.
-- The traffic is a ring: each step overwrites the one that is `steps` older.
--
-- Input:  counts        numbers to add to those of the current step
--         step, steps   the seconds in a step, and how many are kept
--         requests      JSON texts, oldest first
--         max_requests  how many the list keeps
-- Result: nil
--include lib/clock

local counts, step, steps = input.counts, input.step, input.steps
local requests, max_requests = input.requests, input.max_requests

local number = math.floor(now() / 1000 / step)
local field = string.format('%d', number % steps)
local stored = cjson.decode(redis.call('HGET', key('recent', 'traffic'), field) or '[0]')
local sums = { number }
for i, count in ipairs(counts) do
  sums[i + 1] = count + (stored[1] == number and stored[i + 1] or 0)
end
redis.call('HSET', key('recent', 'traffic'), field, cjson.encode(sums))

for _, request in ipairs(requests) do
  redis.call('LPUSH', key('recent', 'requests'), request)
end
if #requests > 0 then
  redis.call('LTRIM', key('recent', 'requests'), 0, max_requests - 1)
end
