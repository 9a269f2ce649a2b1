-- Brings the scores in adapters' pools up to date; see lib/fleet/pools.lua.
--
-- Input:  pools     [{role, model, group}]
--         interval  instead, to ask for a round: the milliseconds until the next
-- Result: how many of the pools are done. For a round: 1 if a score has changed, and no other replica has just had one.
return require('transaction').run(function(tx, input)
  if input.pools then
    return tx:change_some(input.pools, function(pool) require('fleet/pools').refresh(tx, pool) end)
  elseif tx.meta.stale_pools and tx:now_ms() >= tx:number('refresh_after') then
    tx:set('stale_pools', nil)
    tx:set('refresh_after', tx:now_ms() + input.interval)
    return 1
  end
end)
