-- Fits the store in a replica's own process to stand in for Redis; see proxy/store/fallback.py. The other
-- replicas' requests are unknown there, so no drain or removal ends. Its caps are this replica's part.
--
-- Input:  config  as JSON text
return require('transaction').run(function(tx, input)
  tx:set('recovering_until', 2 ^ 52)
  tx:set('uncertain', nil)
  require('fleet/config').adopt_flags(tx, input.config, true)
end)
