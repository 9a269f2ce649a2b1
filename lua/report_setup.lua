-- Records how an engine is set up, so that every replica can name the mistakes in that.
--
-- Input:  address
--         setup  the Setup of proxy/core/backend.py, with each value as text
-- Result: nil
--include lib/fence
--include lib/fleet/backend

local backend = read_backend(input.address)
if backend and backend.state ~= 'removed' then
  for field, value in pairs(input.setup) do
    backend[field] = value
  end
  save_backend(backend)
end
