-- Taints backends, or refuses them all. Each leaves when its own last lease ends.
-- An address that is not registered is passed over, so the call can be repeated.
--
-- Input:  addresses, and optionally the role that they must have
-- Result: how many of the addresses are done, or the reason for refusing
local backends = require('fleet/backends')

return require('transaction').run(function(tx, input)
  for _, address in ipairs(input.role and input.addresses or {}) do
    local known = backends.glance(tx, address, { 'role', 'intent' })
    if known.role and known.intent ~= 'remove' and known.role ~= input.role then
      return address .. ' is registered as ' .. known.role .. ', not ' .. input.role
    end
  end
  return tx:change_some(input.addresses, function(address)
    local backend = backends.read(tx, address)
    if backend and backend.intent ~= 'remove' then
      backend.intent, backend.reason, backend.by_api, backend.stamp = 'remove', '', '0', tostring(tx:next_version())
      backends.save(tx, backend, 'taint')
    end
  end)
end)
