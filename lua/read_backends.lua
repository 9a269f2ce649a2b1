-- Reads records that did not fit into the result of another script. It changes nothing.
--
-- Input:  addresses
-- Result: {records, other addresses}, as in lib/fleet/view.lua
return require('transaction').run(function(tx, input)
  return require('fleet/view').records(tx, input.addresses)
end)
