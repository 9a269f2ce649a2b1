-- Records that backends are awake, and may open the gate. Those that are not stay out of service.
--
-- Input:  addresses, opens
--         is_probe  if so, it counts only while the gate is open, as a sleep may have begun since
-- Result: nil
--include fence
--include admit
--include gate

local addresses, opens = input.addresses, input.opens

if input.is_probe and gate ~= 'awake' then
  return nil
end
for _, address in ipairs(addresses) do
  local backend = read_backend(address)
  if backend and backend.asleep == '1' then
    backend.asleep, backend.stamp = '0', tostring(next_version())
    save_backend(backend, not opens and 'update' or nil)
  end
end
if opens then
  set_gate('awake', 'wait')
  admit()
end
