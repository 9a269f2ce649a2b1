-- Records one replica's probe.
--
-- Input:  address
--         problem  what the probe ran into; absent if it passed
--         models   optional: what the engine serves, as JSON text
--         owned_by, context  optional: what its model cards say of its kind, and its tokens
-- Result: nil
--include lib/fence
--include lib/fleet/backend

local address, problem, models = input.address, input.problem, input.models

local backend = read_backend(address)
if not backend or backend.state == 'removed' then
  return nil
end

local owned_by = input.owned_by or backend.owned_by
local context = input.context and whole(input.context) or backend.context

local before = cjson.decode(backend.failing)
local failing, all_fail, changed = {}, true, owned_by ~= backend.owned_by or context ~= backend.context
for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
  if id == replica then
    failing[id] = problem
  else
    failing[id] = before[id]
  end
  all_fail = all_fail and failing[id] ~= nil
  changed = changed or failing[id] ~= before[id]
  before[id] = nil
end
changed = changed or next(before) ~= nil -- the word of a replica that is gone no longer counts

local health = health_after(backend.health, not problem, all_fail)
local is_overdue = health == 'unknown' and backend.by_api == '1' and backend.by_flags == '0'
  and now() >= tonumber(backend.wait_until)
if is_overdue and all_fail then
  backend.by_api, backend.stamp = '0', tostring(next_version())
  backend.failing = cjson.encode(failing)
  save_backend(backend, 'drop')
elseif changed or health ~= backend.health or (models and models ~= backend.models) then
  if health == 'down' then
    forget_cache(backend)
    backend.ranks = '' -- it may come back with fewer, and refuse a rank that it lacks
    backend.learned, backend.slowness, backend.decode_slowness, backend.hit_rate = '{}', '1', '1', '1'
  end
  if models and models ~= backend.models then
    redis.call('DEL', key('turns')) -- or it would keep a counter for every model there ever was
  end
  backend.health, backend.models, backend.owned_by = health, models or backend.models, owned_by
  backend.context = context
  backend.failing = next(failing) and cjson.encode(failing) or '{}'
  save_backend(backend, 'health')
end
