-- Adds a replica's last second to the fleet's traffic, and its notable requests to their list.
-- The traffic is a ring: each step overwrites the one that is `steps` older.
--
-- Input:  counts        numbers to add to those of the current step
--         step, steps   the seconds in a step, and how many are kept
--         requests      JSON texts, oldest first
--         max_requests  how many the list keeps
return require('transaction').run_unfenced(function(tx, input)
  local number = math.floor(tx:now_ms() / 1000 / input.step)
  local field, sums = string.format('%d', number % input.steps), { number }
  local stored = cjson.decode(redis.call('HGET', tx:key('recent', 'traffic'), field) or '[0]')
  for i, count in ipairs(input.counts) do
    sums[i + 1] = count + (stored[1] == number and stored[i + 1] or 0)
  end
  redis.call('HSET', tx:key('recent', 'traffic'), field, cjson.encode(sums))
  for _, request in ipairs(input.requests) do
    redis.call('LPUSH', tx:key('recent', 'requests'), request)
  end
  redis.call('LTRIM', tx:key('recent', 'requests'), 0, input.max_requests - 1)
end)
