-- Taints backends, all or none. Each leaves when its own last lease ends.
-- An address that is not registered is passed over, so the call can be repeated.
--
-- Input:  addresses, and optionally the role that they must have
-- Result: the reason for refusing, or nil
--include lib/fence
--include lib/fleet/backend

local addresses, role = input.addresses, input.role

local leaving = {}
for _, address in ipairs(addresses) do
  local backend = read_backend(address)
  if backend and backend.intent ~= 'remove' then
    if role and backend.role ~= role then
      return address .. ' is registered as ' .. backend.role .. ', not ' .. role
    end
    leaving[#leaving + 1] = backend
  end
end

for _, backend in ipairs(leaving) do
  backend.intent, backend.reason, backend.by_api = 'remove', '', '0'
  backend.stamp = tostring(next_version())
  save_backend(backend, 'taint')
end
