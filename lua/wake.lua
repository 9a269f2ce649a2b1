-- Records that backends are awake, and with the last may open the gate. The others stay out of service.
--
-- Input:  addresses, opens
--         token  of the caller's turn. A probe has none, and counts only while the gate is open.
-- Result: how many of the addresses are done, or the reason for refusing
--include lib/fence
--include lib/queue/admit
--include lib/fleet/gate

local addresses, opens = input.addresses, input.opens

local has_turn = input.token and redis.call('GET', key('sleeper')) == input.token
if not (has_turn or (not input.token and (gate or 'awake') == 'awake')) then
  return 'this command has lost its turn; send it again'
end
local count = change_some(addresses, function(address)
  local backend = read_backend(address)
  if backend and backend.asleep == '1' then
    backend.asleep, backend.stamp = '0', tostring(next_version())
    save_backend(backend, not opens and 'update' or nil)
  end
end)
if opens and count == #addresses then
  set_gate('awake', 'wait')
  admit()
end
return count
