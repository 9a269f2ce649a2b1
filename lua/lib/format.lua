-- Ends the script if Redis holds state that the caller, whose format is in its input, may damage.
--include lib/clock

if meta('format') > input.format then
  return redis.error_reply('FORMAT its state has format ' .. meta('format')
    .. ' and this pd-proxy knows format ' .. input.format
    .. '; upgrade, or use another --redis-prefix')
end
