-- Records that backends are awake, and may open the gate. Those that are not stay out of service.
--
-- Input:  addresses, opens
-- Result: nil
--include fence
--include admit
--include gate

local addresses, opens = input.addresses, input.opens

for _, address in ipairs(addresses) do
  local backend = read_backend(address)
  if backend and backend.asleep == '1' then
    backend.asleep, backend.stamp = '0', tostring(next_version())
    save_backend(backend, not opens and 'update' or nil)
  end
end
if opens then
  set_gate('awake', 'wait', '')
  admit()
end
