-- Brings the scores in adapters' pools up to date; see lib/fleet/pool.lua.
--
-- Input:  pools     [{role, model, group}]
--         interval  instead, to ask for a round: the milliseconds until the next
-- Result: 1; or nil if no score has changed since the last round, or another replica has just had one
--include lib/fence
--include lib/clock
--include lib/fleet/pool

if input.interval then
  if not has_stale_pools or now() < meta('refresh_after') then
    return nil
  end
  redis.call('HDEL', key('meta'), 'stale_pools')
  redis.call('HSET', key('meta'), 'refresh_after', whole(now() + input.interval))
end
for _, pool in ipairs(input.pools or NONE) do
  refresh_pool(pool)
end
return 1
