-- Records that backends are awake, and may open the gate. Those that are not stay out of service.
--
-- Input:  addresses, opens
--         token  of the caller's turn. A probe has none, and counts only while the gate is open.
-- Result: 1 if it counted
--include lib/fence
--include lib/queue/admit
--include lib/fleet/gate

local addresses, opens = input.addresses, input.opens

local has_turn = input.token and redis.call('GET', key('sleeper')) == input.token
if not (has_turn or (not input.token and (gate or 'awake') == 'awake')) then
  return 0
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
return 1
