-- Drops the prefix index's entries for backends whose cache has been emptied.
--
-- Input:  addresses
-- Result: nil
--include lib/fence
--include lib/fleet/backend

for _, address in ipairs(input.addresses) do
  local backend = read_backend(address)
  if backend then
    forget_cache(backend)
    redis.call('HSET', key('backend', address), 'cache', backend.cache)
  end
end
