-- Reads some of what report_usage.lua has counted. It changes nothing.
--
-- Input:  first, count  of the tenants
-- Result: {the Unix time since which it is counted, [{tenant, in flight, queued, its hash}]}
--include lib/call

local rows = {}
for i, name in ipairs(redis.call('ZRANGE', key('usage'), input.first, input.first + input.count - 1)) do
  rows[i] = {
    name, tonumber(redis.call('HGET', key('tenants', 'inflight'), name)) or 0,
    tonumber(redis.call('ZSCORE', key('tenants', 'queued'), name)) or 0,
    redis.call('HGETALL', key('usage', name)),
  }
end
return { tonumber(redis.call('ZRANGE', key('usage'), 0, 0, 'WITHSCORES')[2]) or 0, rows }
