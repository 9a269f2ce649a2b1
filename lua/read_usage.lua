-- Reads some of what report_usage.lua has counted. It changes nothing.
--
-- Input:  first, count  of the tenants
-- Result: [{a tenant's usage as in lib/usage.lua, its requests in flight, those queued}]
return require('transaction').run(function(tx, input)
  local rows = {}
  for i, name in ipairs(redis.call('ZRANGE', tx:key('usage'), input.first, input.first + input.count - 1)) do
    rows[i] = {
      require('usage').of(tx, name), tonumber(redis.call('HGET', tx:key('tenants', 'inflight'), name)) or 0,
      tonumber(redis.call('ZSCORE', tx:key('tenants', 'queued'), name)) or 0,
    }
  end
  return rows
end)
