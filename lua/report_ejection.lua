-- Records, for people, that a replica has ejected a backend. It stays in its pools.
--
-- Input:  address
--         cause  how it fails; absent once it is readmitted
local backends = require('fleet/backends')

return require('transaction').run(function(tx, input)
  local backend = backends.read_member(tx, input.address)
  local ejected = backend and cjson.decode(backend.ejected or '{}')
  if not backend or ejected[tx.replica] == input.cause then
    return nil
  end
  for id, cause in pairs(ejected) do
    ejected[id] = redis.call('SISMEMBER', tx:key('replicas'), id) == 1 and cause or nil
  end
  local is_first = not next(ejected)
  ejected[tx.replica] = input.cause
  backend.ejected = require('util').encode_object(ejected)
  backends.save(tx, backend, (is_first and 'eject') or (not next(ejected) and 'readmit') or nil)
end)
