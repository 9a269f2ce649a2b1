-- Drops the prefix index's entries for backends whose cache has been emptied.
--
-- Input:  addresses
return require('transaction').run(function(tx, input)
  for _, address in ipairs(input.addresses) do
    if redis.call('EXISTS', tx:key('backend', address)) == 1 then
      redis.call('HSET', tx:key('backend', address), 'cache', tostring(tx:next_version()))
    end
  end
end)
