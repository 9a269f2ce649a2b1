-- Records, for people, that a replica has ejected a backend. It stays in its pools.
--
-- Input:  address
--         cause  how it fails; absent once it is readmitted
-- Result: nil
--include lib/fence
--include lib/fleet/backend

local address, cause = input.address, input.cause

local backend = read_backend(address)
local ejected = backend and cjson.decode(backend.ejected or '{}')
if not backend or backend.state == 'removed' or ejected[replica] == cause then
  return nil
end

for id in pairs(ejected) do
  if redis.call('SISMEMBER', key('replicas'), id) == 0 then
    ejected[id] = nil
  end
end
local is_first = not next(ejected)
ejected[replica] = cause
backend.ejected = next(ejected) and cjson.encode(ejected) or '{}'
save_backend(backend, (is_first and 'eject') or (not next(ejected) and 'readmit') or nil)
