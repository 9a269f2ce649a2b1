-- Stores how a replica's requests have gone lately. The key ends with the replica, or its news.
--
-- Input:  outcomes  as JSON text
--         ttl       in milliseconds
return require('transaction').run_unfenced(function(tx, input)
  redis.call('SET', tx:key('outcomes', tx.replica), input.outcomes, 'PX', input.ttl)
end)
