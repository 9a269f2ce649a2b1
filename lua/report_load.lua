-- Records what an engine says of itself. Requests that it has beyond ours count against it in its
-- pools, once two readings in a row have shown them.
--
-- Input:  address
--         reading  the Reading of proxy/core/backend.py
-- Result: nil
--include lib/fence
--include lib/fleet/backend

local address, reading = input.address, input.reading

local backend = read_backend(address)
if not backend or backend.state == 'removed' then
  return nil
end

-- Against the most that we had there since the last reading, so that its age does not matter.
local before, load = cjson.decode(backend.reading), load_of(backend)
reading.surplus = math.max(0, (reading.running or 0) + (reading.waiting or 0) - backend.peak)
backend.excess = math.min(reading.surplus, before.surplus or 0)

-- Nothing is known of other people's requests, so they are taken to be like ours.
if tonumber(backend.inflight) > 0 then
  backend.usual_load = math.ceil(load / backend.inflight)
elseif backend.usual_load == '0' then
  backend.usual_load = backend.role == 'prefill' and 200 or 1000
end

if reading.tokens_seen and before.tokens_seen then
  reading.is_moving = reading.tokens_seen > before.tokens_seen
end
reading.tokens_seen = reading.tokens_seen or before.tokens_seen
if (reading.tokens_seen or 0) < (before.tokens_seen or 0) then -- it has restarted
  forget_cache(backend)
end

redis.call('HSET', key('backend', address), 'reading', cjson.encode(reading),
  'excess', backend.excess, 'usual_load', backend.usual_load, 'peak', backend.inflight - backend.holding,
  'capacity', reading.capacity or backend.capacity, 'cache', backend.cache)
score_in_pools(stats_of(address))
