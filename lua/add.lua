-- Adds backends, all or none. Adding one that is being removed cancels the removal.
-- A drain for maintenance stays, so that an engine which registers itself cannot end it.
--
-- Input:  role, backends [{address, url}], optional group and weight
--         wait  milliseconds after which one that never answered a probe is dropped
-- Result: the reason for refusing, or nil
--include fence
--include backend

local role, backends, group, weight = input.role, input.backends, input.group, input.weight
local wait = input.wait

for _, given in ipairs(backends) do
  local known = read_backend(given.address)
  if known and known.role ~= role and known.state ~= 'tainted' and known.state ~= 'removed' then
    return given.address .. ' is registered as ' .. known.role .. '; remove it first'
  end
end

for _, given in ipairs(backends) do
  local backend = read_backend(given.address)
  if not backend or backend.state == 'removed' then
    local by_flags = backend and backend.by_flags or '0'
    backend = new_backend(given.address, given.url, role)
    backend.by_flags = by_flags
  end
  backend.url, backend.role, backend.by_api = given.url, role, '1'
  backend.group, backend.weight = group or backend.group, weight or backend.weight
  if backend.intent == 'remove' then
    backend.intent, backend.deadline, backend.overdue = 'serve', '0', '0'
  end
  backend.wait_until, backend.stamp = tostring(now() + wait), tostring(next_version())
  save_backend(backend, 'add')
end
