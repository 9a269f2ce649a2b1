-- Reads records that did not fit into the result of another script. It changes nothing.
--
-- Input:  addresses
-- Result: the records of those that still have one, each with its `load`
--include lib/fence
--include lib/fleet/view

return (records_of(input.addresses))
