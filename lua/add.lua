-- Adds backends, or refuses them all. Adding one that is being removed cancels the removal.
-- A drain for maintenance stays, so that an engine which registers itself cannot end it.
--
-- Input:  role, backends [{address, url}], optional group and weight
--         wait  milliseconds after which one that never answered a probe is dropped
-- Result: how many of the backends are done, or the reason for refusing
local backends = require('fleet/backends')

local FROM_POD = { 'by_kubernetes', 'pod', 'pod_uid', 'pod_problem', 'pod_selection', 'pod_seen', 'group' }

local function add(tx, given, input)
  local backend = backends.read(tx, given.address)
  if not backend or backend.state == 'removed' then
    local tombstone = backend or {}
    backend = backends.new(tx, given.address, given.url, input.role)
    backend.by_flags = tombstone.by_flags or '0'
    for _, field in ipairs(tombstone.by_kubernetes == '1' and FROM_POD or {}) do
      backend[field] = tombstone[field]
    end
  end
  -- A discovered pod still leaves with the pod, because its IP will go to another.
  if backend.by_kubernetes ~= '1' or backend.role ~= input.role then
    backend.by_api = '1'
  end
  backend.url, backend.role = given.url, input.role
  backend.group, backend.weight = input.group or backend.group, input.weight or backend.weight
  if backend.intent == 'remove' then
    backend.intent, backend.deadline, backend.overdue = 'serve', '0', '0'
  end
  backend.wait_until, backend.stamp = tostring(tx:now_ms() + input.wait), tostring(tx:next_version())
  backends.save(tx, backend, 'add')
end

return require('transaction').run(function(tx, input)
  for _, given in ipairs(input.backends) do
    local known = backends.glance(tx, given.address, { 'role', 'state' })
    if known.role and known.role ~= input.role and known.state ~= 'tainted' and known.state ~= 'removed' then
      return given.address .. ' is registered as ' .. known.role .. '; remove it first'
    end
  end
  return tx:change_some(input.backends, function(given) add(tx, given, input) end)
end)
