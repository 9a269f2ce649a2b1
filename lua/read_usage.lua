-- Reads some of what report_usage.lua has counted. It changes nothing.
--
-- Input:  first, count  of the tenants
-- Result: [{usage_of a tenant, its requests in flight, those queued}]
--include lib/fence
--include lib/usage

local rows = {}
for i, name in ipairs(redis.call('ZRANGE', key('usage'), input.first, input.first + input.count - 1)) do
  rows[i] = {
    usage_of(name), tonumber(redis.call('HGET', key('tenants', 'inflight'), name)) or 0,
    tonumber(redis.call('ZSCORE', key('tenants', 'queued'), name)) or 0,
  }
end
return rows
