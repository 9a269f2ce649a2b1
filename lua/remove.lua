-- Taints backends, or refuses them all. Each leaves when its own last lease ends.
-- An address that is not registered is passed over, so the call can be repeated.
--
-- Input:  addresses, and optionally the role that they must have
-- Result: how many of the addresses are done, or the reason for refusing
--include lib/fence
--include lib/fleet/backend

local addresses, role = input.addresses, input.role

for _, address in ipairs(role and addresses or NONE) do
  local known = glance_at(address, { 'role', 'intent' })
  if known.role and known.intent ~= 'remove' and known.role ~= role then
    return address .. ' is registered as ' .. known.role .. ', not ' .. role
  end
end

return change_some(addresses, function(address)
  local backend = read_backend(address)
  if backend and backend.intent ~= 'remove' then
    backend.intent, backend.reason, backend.by_api = 'remove', '', '0'
    backend.stamp = tostring(next_version())
    save_backend(backend, 'taint')
  end
end)
