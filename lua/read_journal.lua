-- Reads what report_traffic.lua and `publish` have kept. It changes nothing.
--
-- Input:  events, requests  optional: how many of the newest to read
-- Result: {the time in milliseconds, the traffic's steps, events, requests}, each as JSON text
--include lib/clock

local function newest(list, count)
  return count and redis.call('LRANGE', key('recent', list), 0, count - 1) or {}
end

return {
  now(),
  redis.call('HVALS', key('recent', 'traffic')),
  newest('events', input.events),
  newest('requests', input.requests),
}
