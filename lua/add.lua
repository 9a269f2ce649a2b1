-- Adds backends, or refuses them all. Adding one that is being removed cancels the removal.
-- A drain for maintenance stays, so that an engine which registers itself cannot end it.
--
-- Input:  role, backends [{address, url}], optional group and weight
--         wait  milliseconds after which one that never answered a probe is dropped
-- Result: how many of the backends are done, or the reason for refusing
--include lib/fence
--include lib/fleet/backend

local FROM_POD = {
  'by_kubernetes', 'pod', 'pod_uid', 'pod_problem', 'pod_selection', 'pod_seen', 'group',
}

local role, backends, group, weight = input.role, input.backends, input.group, input.weight
local wait = input.wait

for _, given in ipairs(backends) do
  local known = glance_at(given.address, { 'role', 'state' })
  if known.role and known.role ~= role and known.state ~= 'tainted' and known.state ~= 'removed' then
    return given.address .. ' is registered as ' .. known.role .. '; remove it first'
  end
end

return change_some(backends, function(given)
  local backend = read_backend(given.address)
  if not backend or backend.state == 'removed' then
    local tombstone = backend or {}
    backend = new_backend(given.address, given.url, role)
    backend.by_flags = tombstone.by_flags or '0'
    for _, field in ipairs(tombstone.by_kubernetes == '1' and FROM_POD or {}) do
      backend[field] = tombstone[field]
    end
  end
  -- A discovered pod still leaves with the pod, because its IP will go to another.
  if backend.by_kubernetes ~= '1' or backend.role ~= role then
    backend.by_api = '1'
  end
  backend.url, backend.role = given.url, role
  backend.group, backend.weight = group or backend.group, weight or backend.weight
  if backend.intent == 'remove' then
    backend.intent, backend.deadline, backend.overdue = 'serve', '0', '0'
  end
  backend.wait_until, backend.stamp = tostring(now() + wait), tostring(next_version())
  save_backend(backend, 'add')
end)
