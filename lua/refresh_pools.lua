-- Brings the scores in adapters' pools up to date; see lib/fleet/pool.lua.
--
-- Input:  pools     [{role, model, group}]
--         is_first  whether these are the first of a round
-- Result: 1; or nil if no score has changed since the last round
--include lib/fence
--include lib/fleet/pool

if input.is_first and redis.call('HDEL', key('meta'), 'stale_pools') == 0 then
  return nil
end
for _, pool in ipairs(input.pools) do
  refresh_pool(pool)
end
return 1
