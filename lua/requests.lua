-- Runs the steps of requests that a replica took in one turn of its event loop, in their order.
-- Starting a script costs more than a step does, and the steps share what they have read.
--
-- Input:  a list of the inputs of lua/requests/, each with its `step`
-- Result: their results; {'error', text} for a step that failed, which the others outlive
--include lib/fence
--include requests/queue
--include requests/reduce
--include requests/release
--include requests/settle

local function reserve(call)
  return queue().reserve(call)
end

local steps, results = { reserve = reserve, reduce = reduce, release = release, settle = settle_tenant }, {}
for i, call in ipairs(input) do
  local is_done, result = pcall(steps[call.step], call)
  results[i] = not is_done and { 'error', text_of(result) } or result or false
end
write_commits()
return results
