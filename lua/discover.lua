-- Declares the pods that a replica has found, unless something newer is known. It never ends
-- an operator's drain or removal of a pod, and never removes what the flags or the API declare.
--
-- Input:  reports  see lib/fleet/pods.lua
-- Result: the newest version known of each reported selection
return require('transaction').run(function(tx, input)
  return require('fleet/pods').take_reports(tx, input.reports)
end)
