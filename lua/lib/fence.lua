-- Ends the script unless the caller is registered and on its newest connection. A call that
-- timed out may still run, even after the release of its own lease.
--include lib/call

if tonumber(redis.call('HGET', key('generations'), replica)) ~= generation then
  return redis.error_reply('FENCED Redis no longer knows this replica')
end
