-- Records one replica's probe. A backend is up while any replica reaches it, and down once all have
-- failed, so one replica's broken network takes nothing from the others. One that has never been up is not down.
--
-- Input:  address
--         problem  what the probe ran into; absent if it passed
--         models   optional: what the engine serves, as JSON text
--         owned_by, context  optional: what its model cards say of its kind, and its tokens
local backends = require('fleet/backends')

-- Returns replica -> problem, whether all replicas have one, and whether any of that is news.
local function failures_now(tx, before, problem)
  local failing, do_all_fail, has_changed = {}, true, before[tx.replica] ~= problem
  before[tx.replica] = problem
  for _, id in ipairs(redis.call('SMEMBERS', tx:key('replicas'))) do
    failing[id], do_all_fail, before[id] = before[id], do_all_fail and before[id] ~= nil, nil
  end
  return failing, do_all_fail, has_changed or next(before) ~= nil -- the word of a replica that is gone no longer counts
end

return require('transaction').run(function(tx, input)
  local backend = backends.read_member(tx, input.address)
  if not backend then
    return nil
  end
  local failing, do_all_fail, has_changed = failures_now(tx, cjson.decode(backend.failing), input.problem)
  backend.failing = require('util').encode_object(failing)
  if do_all_fail and backend.health == 'unknown' and backend.by_api == '1' and backend.by_flags == '0'
    and tx:now_ms() >= tonumber(backend.wait_until) then
    backend.by_api, backend.stamp = '0', tostring(tx:next_version())
    return backends.save(tx, backend, 'drop')
  end

  if input.models and input.models ~= backend.models then
    redis.call('DEL', tx:key('turns')) -- or it would keep a counter for every model there ever was
  end
  local health = (not input.problem and 'up') or (do_all_fail and backend.health == 'up' and 'down') or nil
  local context = input.context and tostring(input.context)
  for field, value in pairs({ health = health, models = input.models, owned_by = input.owned_by, context = context }) do
    has_changed, backend[field] = has_changed or backend[field] ~= value, value
  end
  if health == 'down' then
    backends.forget_cache(tx, backend)
    backend.ranks = '' -- it may come back with fewer, and refuse a rank that it lacks
    backend.learned, backend.slowness, backend.decode_slowness, backend.hit_rate = '{}', '1', '1', '1'
  end
  if has_changed then
    backends.save(tx, backend, 'health')
  end
end)
