-- Has backends count as asleep, whatever their engines make of the command that they are about to get.
--
-- Input:  addresses
--         token         of the caller's lock; see lock_gate.lua
--         clears_cache  whether the engines will drop their prefix caches
-- Result: how many of the addresses are done, or the reason for refusing
local backends = require('fleet/backends')

return require('transaction').run(function(tx, input)
  if require('fleet/gate').lock_owner(tx) ~= input.token then
    return 'a later command has overtaken this one'
  end
  return tx:change_some(input.addresses, function(address)
    local backend = backends.read_member(tx, address)
    if backend and backend.health ~= 'unknown' then
      backend.asleep, backend.stamp = '1', tostring(tx:next_version())
      if input.clears_cache then
        backends.forget_cache(tx, backend)
      end
      backends.save(tx, backend)
    end
  end)
end)
