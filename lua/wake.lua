-- Records that backends are awake, and with the last may open the gate. The others stay out of service.
--
-- Input:  addresses, opens
--         token  of the caller's lock. A probe has none, and counts only while the gate is open.
-- Result: how many of the addresses are done, or the reason for refusing
local backends, gate = require('fleet/backends'), require('fleet/gate')

return require('transaction').run(function(tx, input)
  if (input.token and gate.lock_owner(tx) ~= input.token) or (not input.token and gate.state(tx) ~= 'awake') then
    return 'this command has lost its turn; send it again'
  end
  local count = tx:change_some(input.addresses, function(address)
    local backend = backends.read(tx, address)
    if backend and backend.asleep == '1' then
      backend.asleep, backend.stamp = '0', tostring(tx:next_version())
      backends.save(tx, backend, not input.opens and 'update' or nil)
    end
  end)
  if input.opens and count == #input.addresses then
    gate.set(tx, 'awake', 'wait')
    tx:set('admission_due', 1)
    require('queue/admission').run(tx)
  end
  return count
end)
