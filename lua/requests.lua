-- Runs the steps of requests that a replica took in one turn of its event loop, in their order.
-- Starting a script costs more than a step does, and the steps share what they have read.
--
-- Input:  a list of the inputs of lua/requests/, each with its `step`
-- Result: their results
--include fence
--include requests/reserve
--include requests/reduce
--include requests/release

local steps, results = { reserve = reserve, reduce = reduce, release = release }, {}
local is_done, problem = pcall(function()
  for i, call in ipairs(input) do
    results[i] = steps[call.step](call) or false
  end
end)
write_commits() -- even after an error, or the load would never match the leases again
return is_done and results or error(problem)
