-- Reads the events, and what report_traffic.lua has kept. It changes nothing.
--
-- Input:  events, requests  optional: how many of the newest to read
-- Result: {the time in milliseconds, the traffic's steps, events, requests}, each as JSON text
return require('transaction').run_unfenced(function(tx, input)
  local function newest(list)
    return input[list] and redis.call('LRANGE', tx:key('recent', list), 0, input[list] - 1) or {}
  end
  return { tx:now_ms(), redis.call('HVALS', tx:key('recent', 'traffic')), newest('events'), newest('requests') }
end)
