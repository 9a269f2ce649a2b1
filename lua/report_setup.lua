-- Records how an engine is set up, so that every replica can name the mistakes in that.
--
-- Input:  address
--         setup  the Setup of proxy/core/backend.py, with each value as text
local backends = require('fleet/backends')

return require('transaction').run(function(tx, input)
  local backend = backends.read_member(tx, input.address)
  if backend then
    for field, value in pairs(input.setup) do
      backend[field] = value
    end
    backends.save(tx, backend)
  end
end)
