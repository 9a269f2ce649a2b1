-- Declares the pods that a replica has found, unless something newer is known. It never ends
-- an operator's drain or removal of a pod, and never removes what the flags or the API declare.
--
-- Input:  reports  see lib/fleet/reports.lua
-- Result: the newest version known of each reported selection
--include lib/fence
--include lib/fleet/reports

return take_reports(input.reports)
