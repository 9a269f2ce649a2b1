-- Stores how a replica's requests have gone lately. The key ends with the replica, or its news.
--
-- Input:  outcomes  as JSON text
--         ttl       in milliseconds
-- Result: nil
--include lib/call

redis.call('SET', key('outcomes', replica), input.outcomes, 'PX', input.ttl)
