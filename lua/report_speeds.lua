-- Adds what a replica has timed to what the fleet has learned; see proxy/scheduler/speeds.py.
--
-- Input:  models    base model -> {prefill, decode, traffic}: lists of sums. The first of each counts.
--         backends  address -> samples; see lib/fleet/speed.lua
--         served    the base models in the caller's view; the others are forgotten
-- Result: a flat list of base models and their sums as JSON, with the `seconds` that `traffic` covers
--include lib/fence
--include lib/fleet/speed

local CURVE_SAMPLES, TRAFFIC_SECONDS = 200, 60

local function faded_sum(old, kept, new)
  local sums = {}
  for i, value in ipairs(new) do
    sums[i] = (old and old[i] or 0) * kept + value
  end
  return sums
end

for address, samples in pairs(input.backends) do
  if redis.call('EXISTS', key('backend', address)) == 1 then
    learn_speed(address, samples)
  end
end

local time = now()
for model, new in pairs(input.models) do
  local sums = cjson.decode(redis.call('HGET', key('speeds'), model) or '{}')
  for _, curve in ipairs({ 'prefill', 'decode' }) do
    local count = math.min(new[curve][1], CURVE_SAMPLES / 4)
    sums[curve] = faded_sum(sums[curve], 1 - count / CURVE_SAMPLES, new[curve])
  end
  local kept = math.exp(((sums.time or time) - time) / 1000 / TRAFFIC_SECONDS)
  sums.traffic, sums.time = faded_sum(sums.traffic, kept, new.traffic), time
  -- The idle time before the first request is no part of the present load.
  local was_idle = sums.traffic[1] - new.traffic[1] < 1
  sums.seconds = was_idle and 1 or sums.seconds * kept + TRAFFIC_SECONDS * (1 - kept)
  redis.call('HSET', key('speeds'), model, cjson.encode(sums))
end

local is_served = set_of(input.served)
for _, model in ipairs(redis.call('HKEYS', key('speeds'))) do
  if not is_served[model] then
    redis.call('HDEL', key('speeds'), model)
  end
end
return redis.call('HGETALL', key('speeds'))
